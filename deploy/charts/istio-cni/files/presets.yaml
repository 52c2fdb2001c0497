# What a null value becomes. templates/_values.tpl gives the order in which these count.

defaults:
  image: install-cni
  global:
    hub: localhost
    logAsJson: false
    logging: {level: info}
    networkPolicy: {}
    defaultResources:
      requests: {cpu: 10m}
  logging: {}
  excludeNamespaces: [kube-system]
  istioOwnedCNIConfig: false
  nri: {socketDir: /var/run/nri}
  ambient: {enabled: false, dnsCapture: true, ipv6: true}
  repair:
    enabled: true
    repairPods: true
    deletePods: false
    labelPods: false
    initContainerName: istio-validation
    brokenPodLabelKey: cni.istio.io/uninitialized
    brokenPodLabelValue: "true"
  cilium: {}
  history:
    enabled: true
    retentionDays: 30
    maxTotalMiB: 256
    prunerResources:
      requests: {cpu: 10m, memory: 64Mi}
  inspect: {port: 15016}
  viewer: {}
  uninstaller: {healthPort: 15017}
  metrics: {port: 15014, alertLabels: {}, podMonitorLabels: {}}
  resourceQuotas: {pods: 5000}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 1}
  terminationGracePeriodSeconds: 30
  podLabels: {}
  podAnnotations: {}
  daemonSetLabels: {}

# values.yaml sets these itself, so that a null can remove them. Left as they are, they yield to any preset.
shipped:
  resources:
    requests: {cpu: 100m, memory: 100Mi}
  tolerations: [{operator: Exists}]

# For these an empty text counts as null too.
node:
  cniBinDir: /opt/cni/bin
  cniConfDir: /etc/cni/net.d
  cniNetnsDir: /var/run/netns
  provider: default
standaloneUnderMultus:
  cniConfDir: /etc/cni/multus/net.d
  cniConfFileName: istio-cni.conf

profiles:
  ambient:
    ambient: {enabled: true}
  demo:
    resources:
      requests: {cpu: 10m, memory: 40Mi}

platforms:
  k3s:
    cniConfDir: /var/lib/rancher/k3s/agent/etc/cni/net.d
    cniBinDir: /var/lib/rancher/k3s/data/cni
  k3d:
    cniConfDir: /var/lib/rancher/k3s/agent/etc/cni/net.d
    cniBinDir: /var/lib/rancher/k3s/data/cni
  microk8s:
    cniConfDir: /var/snap/microk8s/current/args/cni-network
    cniBinDir: /var/snap/microk8s/current/opt/cni/bin
  minikube:
    cniNetnsDir: /var/run/docker/netns
  gke:
    cniBinDir: /home/kubernetes/bin
    resourceQuotas: {enabled: true}
  openshift:
    cniBinDir: /var/lib/cni/bin
    cniConfDir: /etc/cni/multus/net.d
    cniConfFileName: istio-cni.conf
    chained: false
    provider: multus

# What differs on a platform's older releases, which a range of Kubernetes versions names.
olderPlatforms:
  k3d:
    versions: "<1.31.7-0 || >=1.32.0-0 <1.32.3-0"
    values: {cniBinDir: /bin}

# The defaults of ambient mode under a compatibilityVersion below each of these.
before:
  "1.25": {dnsCapture: false}
  "1.26": {shareHostNetworkNamespace: true}
