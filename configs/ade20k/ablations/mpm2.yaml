extends: ade20k/spnet50
model:
  placement: none
eval:
  scales: [1.0]
  flip: false
