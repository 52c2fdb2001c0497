# These are the values of Istio's cni chart, and a few of our own. Each also works under a `cni.`
# prefix. A null value takes the default of the platform or profile, and any other value beats it.

# ambient, or openshift-ambient. Istio's other profiles change nothing here.
profile: ""
revision: ""

# The image is hub/image:tag, or image alone if it holds a slash. No image is published: push the
# one from `make image`. The tag defaults to the chart's appVersion.
hub: ""
image: install-cni
tag: ""
pullPolicy: ""

global:
  # k3s, k3d, microk8s, minikube, gke, openshift or eks. GKE is also recognised by its version.
  platform: ""
  hub: localhost
  tag: ""
  imagePullPolicy: ""
  imagePullSecrets: []
  logAsJson: false
  logging:
    level: info
  # true for nftables, false for iptables; null for nftables where the kernel has it.
  nativeNftables: null
  # Let the agent reach the API server, and be probed and scraped, under a default-deny policy.
  networkPolicy:
    enabled: false

logging:
  level: ""

# Directories on the node.
cniBinDir: null    # /opt/cni/bin
cniConfDir: null   # /etc/cni/net.d
cniNetnsDir: null  # /var/run/netns
# The config file to join or, with chained false, to write. By default, the one that the runtime uses.
cniConfFileName: null
# false writes a standalone config for Multus.
chained: null      # true
# multus adds the NetworkAttachmentDefinition default/istio-cni, and makes chained false by default.
provider: null     # default
excludeNamespaces: [kube-system]

# Leave the primary config alone, and keep a copy with our entry ahead of it.
istioOwnedCNIConfig: false
istioOwnedCNIConfigFileName: ""
# Put our entry in a drop-in file. Needs containerd 2.1 or CRI-O 1.33.
dropIn: false
# false leaves no credential on the node, and holds all new pods while the agent is away.
writeKubeconfig: true
# Remove the taint cni.istio.io/not-ready once the node can capture pods. Grants patch on nodes.
untaintNode: false

# Hold back a mesh pod's containers until it is captured. The NRI socket gives control of every
# container on the node.
nri:
  enabled: false
  socketDir: /var/run/nri

ambient:
  enabled: null  # true under an ambient profile
  # A list of podSelector and namespaceSelector pairs. By default, istio.io/dataplane-mode decides.
  enablementSelectors: null
  dnsCapture: true
  ipv6: true
  shareHostNetworkNamespace: false
  # Take the pods out of the mesh when the agent is uninstalled.
  releasePodsOnUninstall: false

# What to do about a sidecar pod that started without its rules. The first mode that is true counts.
repair:
  enabled: true
  repairPods: true
  deletePods: false
  labelPods: false
  initContainerName: istio-validation
  brokenPodLabelKey: cni.istio.io/uninitialized
  brokenPodLabelValue: "true"

cilium:
  # Admit the health probes of ambient pods under Cilium's default deny.
  probePolicy: false

metrics:
  # 127.0.0.1 keeps /metrics for one of extraContainers, such as kube-rbac-proxy.
  host: ""
  port: 15014
  # Make a PrometheusRule from files/alerts.yaml, with these labels.
  alerts: false
  alertLabels: {}

# Variables of the agent, which beat the values above.
env: {}
extraContainers: []
extraVolumes: []
extraClusterRoleRules: []

resources:
  requests:
    cpu: 100m
    memory: 100Mi
resourceQuotas:
  enabled: null  # true on GKE outside kube-system
  pods: 5000
tolerations:
  - operator: Exists
affinity: {}
nodeSelector:
  kubernetes.io/os: linux
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxUnavailable: 1
terminationGracePeriodSeconds: 30
podLabels: {}
podAnnotations: {}
daemonSetLabels: {}
seccompProfile: {}
seLinuxOptions: null  # type spc_t on OpenShift and with Multus
