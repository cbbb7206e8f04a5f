extends: locomotion
data.source: generated:halfcheetah-medium-replay
presets:
  mopo.algorithm: {horizon: 5, penalty_weight: 0.5}
  combo.algorithm: {horizon: 5, conservative_weight: 0.5}
  mobile.algorithm: {horizon: 5, penalty_weight: 0.1}
  rebrac.algorithm: {actor_penalty: 0.01, critic_penalty: 0.001}
  bear.algorithm: {kernel: gaussian}
