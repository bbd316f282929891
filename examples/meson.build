math_dep = cc.find_library('m', required: false)

allreduce_exe = executable('allreduce', 'allreduce.c', dependencies: kvlane_dep)
kmeans_exe = executable('kmeans', 'kmeans.c', dependencies: kvlane_dep)
logistic_exe = executable('logistic', 'logistic.c', dependencies: [kvlane_dep, math_dep])

# Without OpenBLAS or zlib, this example and its tests are left out.
mnist_exe = executable(
  'mnist',
  files('idx.c', 'mnist.c', 'perceptron.c', 'safetensors.c'),
  dependencies: [
    kvlane_dep,
    math_dep,
    dependency('jansson'),
    dependency('openblas', required: false, disabler: true),
    dependency('zlib', required: false, disabler: true),
  ],
)

subdir('ps-lite')
