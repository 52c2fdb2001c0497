# The definition of the objects in pkg/agentapi/nodehistory. templates/history.yaml adds the release's labels.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodehistories.cni.istio.io
  # Deleting the definition deletes every history, which a rollback or an uninstall must not do.
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  group: cni.istio.io
  scope: Cluster
  names: {kind: NodeHistory, listKind: NodeHistoryList, plural: nodehistories, singular: nodehistory}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Gaps, type: integer, jsonPath: .gaps}
        - {name: Until, type: string, jsonPath: .until}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          description: The record of how the pods of the node with this name were captured. Read it with kubectl istio-cni report.
          required: [format, until, gaps, data]
          properties:
            format:
              description: The format of data.
              type: integer
              minimum: 1
            writer:
              description: Identifies the file on the node that the history came from.
              type: string
              maxLength: 256
            until:
              description: The end of the time that the history covers.
              type: string
              format: date-time
              maxLength: 64
            gaps:
              description: The number of times that a mesh pod's traffic could pass its proxy by.
              type: integer
              minimum: 0
            data:
              description: The history, as JSON in gzip.
              type: string
              format: byte
              # This is nodehistory.MaxData in base64.
              maxLength: 65536
