extends: ade20k/spnet50
model:
  placement: both
eval:
  scales: [1.0]
  flip: false
