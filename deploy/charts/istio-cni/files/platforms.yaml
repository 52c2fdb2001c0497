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
