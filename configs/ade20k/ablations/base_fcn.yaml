extends: ade20k/spnet50
model:
  placement: none
  mpms: 0
eval:
  scales: [1.0]
  flip: false
