groups:
  - name: gpuhook
    rules:
      - alert: GpuhookGrantLost
        expr: max by (node) (gpuhook_lost_grants) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A container on {{ $labels.node }} cannot open its GPU, and gpuhook cannot repair that.
      - alert: GpuhookRefusals
        # A counter appears with its first refusal, which increase() alone would miss.
        expr: >-
          sum by (node, reason) (
            increase(gpuhook_verdicts_total{verdict="refused"}[10m]) > 0
            or (gpuhook_verdicts_total{verdict="refused"} unless gpuhook_verdicts_total offset 10m)
          )
        labels: {severity: warning}
        annotations:
          summary: gpuhook has refused containers on {{ $labels.node }} ({{ $labels.reason }}).
      - alert: GpuhookDoubleAllocation
        expr: max by (node, gpu) (gpuhook_double_allocation) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Several pods on {{ $labels.node }} have {{ $labels.gpu }}, which is not time-sliced.
      - alert: GpuhookNodeNotServed
        expr: max by (node) (gpuhook_node_served or up{job="gpuhook"} == 0) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: gpuhook's pod on {{ $labels.node }} is not ready, or does not answer.
