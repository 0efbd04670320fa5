extends: ade20k/spnet50
model:
  placement: none
  branches: long_range
eval:
  scales: [1.0]
  flip: false
