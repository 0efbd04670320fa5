extends: voc/dpn
data:
  name: camvid
train:
  steps: 10000
eval:
  window: null
