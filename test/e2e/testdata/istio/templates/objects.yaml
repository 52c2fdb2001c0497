apiVersion: v1
kind: ServiceAccount
metadata: {name: istio-cni}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: istio-cni}
rules:
  - {apiGroups: [""], resources: [pods, nodes, namespaces], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch, update]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [istio-cni-node], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: istio-cni}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: istio-cni}
subjects:
  - {kind: ServiceAccount, name: istio-cni, namespace: istio-system}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: istio-cni-config}
data:
  AMBIENT_ENABLED: "true"
  CHAINED_CNI_PLUGIN: "true"
  EXCLUDE_NAMESPACES: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: istio-cni-node
  labels: {k8s-app: istio-cni-node}
spec:
  selector:
    matchLabels: {k8s-app: istio-cni-node}
  template:
    metadata:
      labels: {k8s-app: istio-cni-node}
    spec:
      serviceAccountName: istio-cni
      terminationGracePeriodSeconds: 5
      containers:
        - name: install-cni
          image: localhost/standin:1
          imagePullPolicy: Never
          envFrom:
            - configMapRef: {name: istio-cni-config}
