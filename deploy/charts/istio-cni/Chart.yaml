apiVersion: v2
name: istio-cni
description: An independent, drop-in replacement for Istio's CNI node agent and plugin
type: application
# make dist and make install set both versions, and the hub below.
version: 0.0.0
appVersion: dev
kubeVersion: ">=1.30.0-0"
keywords: [istio, cni, ambient]
annotations:
  # Where the image is published. It is not a value, since helm upgrade --reuse-values would keep the old chart's.
  istio-cni/hub: ""
