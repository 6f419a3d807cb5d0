# kubectl -n argocd patch configmap argocd-cm --patch-file health.yaml
data:
  resource.customizations.health.sandpool.dev_VmPool: |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "waiting for the controller"}
    end
    local health = {status = "Progressing"}
    for _, condition in ipairs(status.conditions or {}) do
      if condition.type == "Stalled" and condition.status == "True" then
        return {status = "Degraded", message = condition.message}
      elseif condition.type == "Reconciling" and condition.status == "True" then
        return {status = "Progressing", message = condition.message}
      elseif condition.type == "Ready" then
        health = {status = condition.status == "True" and "Healthy" or "Progressing", message = condition.message}
      end
    end
    return health
  resource.customizations.health.sandpool.dev_AnalysisJob: |
    local status = obj.status or {}
    local verdicts = {Succeeded = "Healthy", Failed = "Degraded"}
    return {status = verdicts[status.phase or ""] or "Progressing", message = status.message}
  # Without this, a wave does not wait for the Application before it.
  resource.customizations.health.argoproj.io_Application: |
    local health = (obj.status or {}).health or {}
    return {status = health.status or "Progressing", message = health.message}
