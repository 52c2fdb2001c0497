# The keys that each block of values may have. The notes name any other, since it is probably misspelt.
# A block that is not listed may hold anything. `unused` are keys of Istio's charts that mean nothing here.
used:
  "": [
    affinity, ambient, chained, cilium, cniBinDir, cniConfDir, cniConfFileName, cniNetnsDir, compatibilityVersion,
    daemonSetAnnotations, daemonSetLabels, docsURL, dropIn, env, excludeNamespaces, extraClusterRoleRules,
    extraContainers, extraVolumes, global, history, hub, image, inspect, istioOwnedCNIConfig,
    istioOwnedCNIConfigFileName, logging, metrics,
    nodeSelector, nri, platform, podAnnotations, podLabels, profile, protectRules, provider, pullPolicy, repair,
    resourceQuotas, resources, revision, seLinuxOptions, seccompProfile, tag, terminationGracePeriodSeconds,
    tolerations, uninstaller, untaintKey, untaintNode, updateStrategy, viewer, writeKubeconfig]
  ambient: [
    dnsCapture, enabled, enablementSelectors, hostProbeUIDs, ipv6, podExclusions, releasePodsOnUninstall,
    shareHostNetworkNamespace]
  cilium: [probePolicy]
  global: [
    defaultResources, hub, imagePullPolicy, imagePullSecrets, logAsJson, logging, nativeNftables, networkPolicy,
    platform, profile, resourceScope, tag]
  global.defaultResources: [claims, limits, requests]
  global.logging: [level]
  global.networkPolicy: [enabled]
  history: [enabled, maxTotalMiB, prunerResources, retentionDays]
  history.prunerResources: [claims, limits, requests]
  inspect: [port]
  logging: [level]
  metrics: [alertLabels, alerts, host, podMonitor, podMonitorLabels, port]
  nri: [enabled, socketDir]
  repair: [brokenPodLabelKey, brokenPodLabelValue, deletePods, enabled, initContainerName, labelPods, repairPods]
  resourceQuotas: [enabled, pods]
  resources: [claims, limits, requests]
  seLinuxOptions: [level, role, type, user]
  seccompProfile: [localhostProfile, type]
  uninstaller: [enabled, healthPort]
  updateStrategy: [rollingUpdate, type]
  updateStrategy.rollingUpdate: [maxSurge, maxUnavailable]
  viewer: [enabled, subjects]
unused:
  "": [
    base, defaultRevision, enabled, gateways, meshConfig, ownerName, pilot, sidecarInjectorWebhook, telemetry,
    useAppArmorAnnotation, variant, ztunnel]
  ambient: [configDir, enableAmbientDetectionRetry, reconcileIptablesOnStartup]
  global: [istioNamespace, meshID, multiCluster, network, proxy, proxy_init, variant, waypoint]
  repair: [hub, tag]
