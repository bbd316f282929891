foreach name, programs : {
  'kmeans': [kvlane_exe, kmeans_exe],
  'logistic': [kvlane_exe, logistic_exe],
  'rows': [kvlane_exe, bench_exe, faulty_bench],
}
  test(
    'examples-' + name,
    find_program(name + '.sh'),
    args: programs,
    protocol: 'tap',
    timeout: 600,
  )
endforeach

test(
  'examples-rows-large',
  find_program('rows-large.sh'),
  args: bench_exe,
  protocol: 'tap',
  suite: 'slow',
  timeout: 600,
)

mnist_programs = [kvlane_exe, mnist_exe]

test('examples-mnist', find_program('mnist.sh'), args: mnist_programs, protocol: 'tap', timeout: 900)
test(
  'examples-mnist-accuracy',
  find_program('mnist-accuracy.sh'),
  args: [mnist_programs, meson.project_source_root() / '..' / 'shared' / 'mnist'],
  protocol: 'tap',
  suite: 'slow',
  is_parallel: false,
  timeout: 900,
)
test(
  'examples-mnist-rdma',
  guest_runner,
  args: [files('mnist-rdma.sh'), mnist_programs],
  protocol: 'tap',
  suite: ['rdma', 'slow'],
  priority: 1,
  timeout: 900,
)
