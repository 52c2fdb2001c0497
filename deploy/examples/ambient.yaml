# The namespace's label puts its pods into the ambient mesh.
apiVersion: v1
kind: Namespace
metadata:
  name: web
  labels:
    istio.io/dataplane-mode: ambient
---
apiVersion: v1
kind: Pod
metadata:
  name: frontend
  namespace: web
spec:
  containers:
    - name: app
      image: app
