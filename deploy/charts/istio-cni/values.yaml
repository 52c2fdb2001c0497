# These are the values of Istio's cni chart, and a few of our own. Each also works under a `cni.`
# prefix, which beats the top level. A null takes the value of the platform or the profile, or else
# the default in its comment. A path beats the platform's. To overrule anything else, use the prefix.

# ambient, demo, openshift-ambient, or platform-NAME. Istio's other profiles change nothing here.
profile: ""
# Take the defaults that this version of Istio had, such as "1.25".
compatibilityVersion: ""
revision: null

# The image is hub/image:tag, or image alone if it holds a slash. A chart from `make dist HUB=...` defaults to
# that hub and its own version, whatever global.hub and global.tag say. Any other chart defaults to those two,
# and then to localhost and its appVersion.
hub: null
image: null  # install-cni
tag: null
pullPolicy: null

global:
  # k3s, k3d, microk8s, minikube, gke, openshift or eks. GKE is also recognised by its version.
  platform: ""
  hub: null  # localhost
  tag: null
  imagePullPolicy: null
  imagePullSecrets: null
  logAsJson: null  # false
  logging:
    level: null  # info
  # true for nftables, false for iptables; null for nftables where the kernel has it.
  nativeNftables: null
  # Let the agent reach the API server, and be probed and scraped, under a default-deny policy.
  networkPolicy:
    enabled: null  # false
  # cluster makes only the objects that have no namespace, and namespace only the others.
  resourceScope: null  # all
  # Stands in when `resources` is null.
  defaultResources: null  # requests.cpu 10m

# debug, info, warn, error or none, or Istio's scope:level pairs. Beats global.logging.level.
logging:
  level: null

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
excludeNamespaces: null  # [kube-system]

# Leave the primary config alone, and keep a copy with our entry ahead of it.
istioOwnedCNIConfig: null          # false
istioOwnedCNIConfigFileName: null  # 02-istio-cni.conflist
# false leaves no credential on the node, and holds all new pods while the agent is away.
writeKubeconfig: true

# The guards. A null turns a guard on wherever the node or the cluster can carry it. true or false forces it.

# Put our entry in a drop-in file. Needs containerd 2.1 or, if forced, CRI-O 1.33.
dropIn: null
# Let nothing in a pod flush or edit its rules. Needs nftables and Linux 6.9.
protectRules: null
# Remove a node's start-up taints once the plugin is in the chain. In ambient mode, also add one to each
# new node, if the cluster serves MutatingAdmissionPolicy.
untaintNode: null
# The key of that taint. By default, one that the node's autoscaler takes for a start-up taint.
untaintKey: null
# Hold back a mesh pod's containers until it is captured. The NRI socket gives control of every
# container on the node.
nri:
  enabled: null  # forced on in ambient mode with a standalone config
  socketDir: /var/run/nri

ambient:
  enabled: null  # true under an ambient profile
  # A list of podSelector and namespaceSelector pairs. By default, istio.io/dataplane-mode decides.
  enablementSelectors: null
  dnsCapture: null  # true
  ipv6: null        # true
  shareHostNetworkNamespace: null  # false
  # The uids, besides root's and the kubelet's, whose connections from the node bypass ztunnel.
  hostProbeUIDs: null  # []
  # Honour the traffic.sidecar.istio.io/exclude* annotations of ambient pods. Whoever can annotate a
  # pod can then step around the mesh's policies.
  podExclusions: false
  # Take the pods out of the mesh when the agent is uninstalled.
  releasePodsOnUninstall: false

# What to do about a sidecar pod that started without its rules. The first mode that is true counts.
repair:
  enabled: null              # true
  repairPods: null           # true
  deletePods: null           # false
  labelPods: null            # false
  initContainerName: null    # istio-validation
  brokenPodLabelKey: null    # cni.istio.io/uninitialized
  brokenPodLabelValue: null  # "true"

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
  # Make a PodMonitor, with these labels. It adds the label `node`, which the alerts and the dashboard use.
  podMonitor: false
  podMonitorLabels: {}
# Where you publish the project's docs directory. The alerts link to troubleshooting.md there.
docsURL: ""

history:
  # Keep each node's history in the API server, so that it outlives the node. See docs/history.md.
  enabled: null        # true
  retentionDays: null  # 30
  # The most that all histories may take in etcd. Beyond it, those of nodes that have gone are dropped.
  maxTotalMiB: null    # 256
  # For the CronJob that applies those two limits.
  prunerResources: null  # requests.cpu 10m, requests.memory 64Mi

inspect:
  # The read-only port on the agent's loopback, which `kubectl istio-cni` asks. 0 turns it off.
  port: 15016
viewer:
  # Make the ClusterRole and the Role istio-cni-viewer, which allow all of `kubectl istio-cni`.
  enabled: false
  # Bind them to these, such as {kind: Group, name: platform}.
  subjects: []

uninstaller:
  # In place of the agent, run a DaemonSet that cleans each node. See docs/install.md.
  enabled: false
  # The port of its readiness probe, on the node's network.
  healthPort: 15017

# Variables of the agent, which beat the values above. Each is a plain value, or {valueFrom: ...} as in a pod.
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
  pods: null     # 5000
# The agent also tolerates the start-up taints that it removes.
tolerations:
  - operator: Exists
affinity: {}
nodeSelector:
  kubernetes.io/os: linux
updateStrategy: null  # RollingUpdate, with maxUnavailable 1
terminationGracePeriodSeconds: null  # 30
podLabels: {}
podAnnotations: {}
daemonSetLabels: {}
daemonSetAnnotations: {}
seccompProfile: {}
seLinuxOptions: null  # the type is spc_t on OpenShift, with Multus, and if you set another field
