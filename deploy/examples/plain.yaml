# No label and no sidecar, so it stays outside the mesh.
apiVersion: v1
kind: Pod
metadata:
  name: batch
  namespace: default
spec:
  containers:
    - name: app
      image: app
