cmocka_dep = dependency('cmocka', required: get_option('tests'))
if not cmocka_dep.found()
  subdir_done()
endif

tap_env = environment({'CMOCKA_MESSAGE_OUTPUT': 'TAP'})
# Tests in a guest are the longest, so they have a priority that starts them first.
guest_runner = find_program('../soft-roce/run')

# For programs that run on both links. ASan has the TCP link's own code from the other programs.
twins = {'shm': [], 'tcp': ['twins']}

subdir('harness')
subdir('checkpoint')
subdir('conformance')
subdir('doctor')
subdir('faults')
subdir('fuzz')
subdir('groups')
subdir('objects')
subdir('allocation')
subdir('clusters')
subdir('project')
subdir('ps')
subdir('packaging')
subdir('status')
subdir('elastic')
subdir('chaos')
subdir('store')
subdir('sum')
subdir('threads')
subdir('tools')
subdir('launch')
subdir('unit')
subdir('examples')

test(
  'soft-roce',
  find_program('soft-roce.sh'),
  protocol: 'tap',
  suite: ['rdma', 'slow'],
  priority: 1,
  timeout: 900,
)
subdir('verbs-model')
subdir('cuda')
subdir('python')
