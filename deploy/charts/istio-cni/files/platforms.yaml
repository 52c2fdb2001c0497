# What a null value becomes: first by platform, then from `any`.
any:
  cniBinDir: /opt/cni/bin
  cniConfDir: /etc/cni/net.d
  cniNetnsDir: /var/run/netns
  provider: default
k3s:
  cniConfDir: /var/lib/rancher/k3s/agent/etc/cni/net.d
  cniBinDir: /var/lib/rancher/k3s/data/cni
k3d:
  cniConfDir: /var/lib/rancher/k3s/agent/etc/cni/net.d
  cniBinDir: /bin
microk8s:
  cniConfDir: /var/snap/microk8s/current/args/cni-network
  cniBinDir: /var/snap/microk8s/current/opt/cni/bin
minikube:
  cniNetnsDir: /var/run/docker/netns
gke:
  cniBinDir: /home/kubernetes/bin
openshift:
  cniBinDir: /var/lib/cni/bin
  provider: multus

# Helm drops a key that a user sets to null. These are the ones that the templates cannot do without.
essential:
  image: install-cni
  global: {hub: localhost, logging: {}, networkPolicy: {}}
  logging: {}
  excludeNamespaces: [kube-system]
  nri: {socketDir: /var/run/nri}
  ambient: {}
  repair: {enabled: true, repairPods: true}
  cilium: {}
  metrics: {port: 15014, alertLabels: {}}
  resourceQuotas: {pods: 5000}
  updateStrategy: {type: RollingUpdate}
  terminationGracePeriodSeconds: 30
  podLabels: {}
  podAnnotations: {}
  daemonSetLabels: {}
