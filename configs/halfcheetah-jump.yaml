extends: locomotion
data.source: generated:halfcheetah-jump
