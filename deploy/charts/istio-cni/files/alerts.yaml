groups:
  - name: istio-cni
    rules:
      - alert: IstioCNIPodUncaptured
        expr: istio_cni_pods{mode!="none", state=~"uncaptured|unknown"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A mesh pod on {{ $labels.instance }} is not captured, or cannot be checked.
          description: Run install-cni status in that agent's pod.
      - alert: IstioCNINoZtunnel
        expr: ztunnel_connected == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No ztunnel is connected to {{ $labels.instance }}, so no ambient pod can start there.
          description: Check the ztunnel pod on that node.
      - alert: IstioCNINotInstalled
        expr: istio_cni_install_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The plugin is not installed on {{ $labels.instance }}.
          description: Run install-cni doctor in that agent's pod.
