extends: locomotion
data.source: generated:walker2d-random
presets:
  mopo.algorithm: {horizon: 1, penalty_weight: 1}
  combo.algorithm: {conservative_weight: 0.5}
  mobile.algorithm: {horizon: 5, penalty_weight: 2}
  rebrac.algorithm: {actor_penalty: 0.01, critic_penalty: 0}
