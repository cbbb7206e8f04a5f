extends: locomotion
data.source: generated:ant-angle
