apiVersion: v2
name: istio-cni
description: An independent, drop-in replacement for Istio's CNI node agent and plugin
type: application
# make dist sets both versions.
version: 0.0.0
appVersion: dev
kubeVersion: ">=1.30.0-0"
keywords: [istio, cni, ambient]
