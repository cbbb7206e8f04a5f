extends: locomotion
data.source: generated:walker2d-medium
presets:
  mopo.algorithm: {horizon: 5, penalty_weight: 0.5}
  combo.algorithm: {horizon: 1, conservative_weight: 5}
  mobile.algorithm: {horizon: 5, penalty_weight: 0.5}
  rebrac.algorithm: {actor_penalty: 0.05, critic_penalty: 0.1}
