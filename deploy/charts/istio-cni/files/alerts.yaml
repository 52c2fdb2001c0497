# These rules expect a job whose name contains istio-cni, and the target label node, as the chart's PodMonitor gives.
# Without that label, an alert names the agent's address.
groups:
  - name: istio-cni
    rules:
      - alert: IstioCNIPodUncaptured
        expr: istio_cni_pods{mode!="none", state=~"uncaptured|unknown"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A mesh pod on {{ or $labels.node $labels.instance }} is not captured, or cannot be checked.
          description: kubectl istio-cni status names the pod and the reason.
          runbook_url: docs/troubleshooting.md#istiocnipoduncaptured

      - alert: IstioCNIPodUnserved
        expr: istio_cni_pods{state="unserved"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: An ambient pod on {{ or $labels.node $labels.instance }} has its rules, but is not served.
          description: Its connections or its health probes may fail. kubectl istio-cni status names the pod.
          runbook_url: docs/troubleshooting.md#istiocnipodunserved

      - alert: IstioCNIRulesKeepVanishing
        # changes() counts scrapes, so one flush of many pods counts once.
        expr: |
          istio_cni_contested_pods > 0
          or sum without (cause) (changes(istio_cni_repairs_total{cause=~"missing|changed|routes"}[30m])) >= 4
        labels: {severity: warning}
        annotations:
          summary: Something keeps undoing the rules of a pod on {{ or $labels.node $labels.instance }}.
          description: Traffic can bypass the mesh each time. kubectl istio-cni report lists the gaps.
          runbook_url: docs/troubleshooting.md#istiocniruleskeepvanishing

      - alert: IstioCNINoZtunnel
        expr: ztunnel_connected == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No ztunnel is connected on {{ or $labels.node $labels.instance }}, so no ambient pod can start there.
          description: Check the ztunnel pod on that node.
          runbook_url: docs/troubleshooting.md#istiocninoztunnel

      - alert: IstioCNINotInstalled
        expr: istio_cni_install_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ or $labels.node $labels.instance }} is not ready, and new pods may miss the plugin.
          description: kubectl istio-cni doctor gives the cause.
          runbook_url: docs/troubleshooting.md#istiocninotinstalled

      - alert: IstioCNIAgentDown
        # A deleted pod leaves no target. kube_node_info, of kube-state-metrics, tells that from a deleted node.
        expr: |
          up{job=~".*istio-cni.*"} == 0
          or (
            group by (node) (last_over_time(istio_cni_info[1d]))
            and on (node) kube_node_info
            unless on (node) (up{job=~".*istio-cni.*"} or istio_cni_info)
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ or $labels.node $labels.instance }} does not answer, or is gone.
          description: Nothing checks or repairs that node's pods, and no ambient pod can start there.
          runbook_url: docs/troubleshooting.md#istiocniagentdown

      - alert: IstioCNIAgentFrozen
        # The time is compared with itself, so the node's clock need not agree with Prometheus's.
        expr: istio_cni_last_progress_timestamp_seconds == istio_cni_last_progress_timestamp_seconds offset 2m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ or $labels.node $labels.instance }} answers, but its work has stopped.
          description: What it says of its pods may be out of date.
          runbook_url: docs/troubleshooting.md#istiocniagentfrozen

      - alert: IstioCNIAgentRestarting
        # The kubelet can restart an agent that crashes or freezes before the two alerts above fire.
        expr: changes(process_start_time_seconds{job=~".*istio-cni.*"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ or $labels.node $labels.instance }} keeps restarting.
          description: kubectl logs --previous and kubectl describe pod give the cause.
          runbook_url: docs/troubleshooting.md#istiocniagentrestarting

      - alert: IstioCNIProbeRuleMissing
        expr: istio_cni_probe_rule_ok == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The probe rule on {{ or $labels.node $labels.instance }} is wrong, and the agent cannot put it right.
          description: Ambient pods there may fail their health probes.
          runbook_url: docs/troubleshooting.md#istiocniproberulemissing

      - alert: IstioCNIProbeRuleDropped
        expr: increase(istio_cni_repairs_total{cause="host"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Something dropped the probe rule on {{ or $labels.node $labels.instance }}.
          description: The agent put it back. Ambient pods may have failed health probes meanwhile.
          runbook_url: docs/troubleshooting.md#istiocniproberuledropped

      - alert: IstioCNIGateDisconnected
        expr: istio_cni_nri_connected == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The NRI gate on {{ or $labels.node $labels.instance }} is not connected to the runtime.
          description: It holds no pod back. If the runtime requires the gate, no container starts.
          runbook_url: docs/troubleshooting.md#istiocnigatedisconnected

      - alert: IstioCNINoAPIServer
        expr: istio_cni_api_connected == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ or $labels.node $labels.instance }} cannot watch the API server.
          description: Running pods stay captured. Changes to labels do not reach them, and new pods may be held.
          runbook_url: docs/troubleshooting.md#istiocninoapiserver
