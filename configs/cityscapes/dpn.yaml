extends: voc/dpn
data:
  name: cityscapes
