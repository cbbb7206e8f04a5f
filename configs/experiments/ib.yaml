# EBPO on all 16 Industrial Benchmark datasets.
extends: ib
grid:
  seed: [5, 6, 7]
  data.source:
    - generated:ib-bad-0.0
    - generated:ib-bad-0.2
    - generated:ib-bad-0.4
    - generated:ib-bad-0.6
    - generated:ib-bad-0.8
    - generated:ib-mediocre-0.0
    - generated:ib-mediocre-0.2
    - generated:ib-mediocre-0.4
    - generated:ib-mediocre-0.6
    - generated:ib-mediocre-0.8
    - generated:ib-optimized-0.0
    - generated:ib-optimized-0.2
    - generated:ib-optimized-0.4
    - generated:ib-optimized-0.6
    - generated:ib-optimized-0.8
    - generated:ib-global-1.0
