extends: ade20k/spnet50
model:
  gate: squeeze_excite
eval:
  scales: [1.0]
  flip: false
