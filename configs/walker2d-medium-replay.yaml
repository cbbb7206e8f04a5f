extends: locomotion
data.source: generated:walker2d-medium-replay
presets:
  mopo.algorithm: {horizon: 1, penalty_weight: 2.5}
  combo.algorithm: {horizon: 1, conservative_weight: 0.5}
  mobile.algorithm: {horizon: 1, penalty_weight: 0.5}
  rebrac.algorithm: {actor_penalty: 0.05, critic_penalty: 0.01}
