extends: ade20k/spnet50
model:
  placement: none
  mpms: 1
eval:
  scales: [1.0]
  flip: false
