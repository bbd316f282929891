# Also for the model of verbs.
group_sequence_sources = files('exercise.c', 'sequence.c')

test_groups = executable(
  'test_groups',
  group_sequence_sources,
  files('../sum/reference.c', 'support.c'),
  files('disagreements.c', 'failures.c', 'hosts.c', 'lifetime.c', 'messages.c'),
  files('overlap.c', 'random.c', 'results.c'),
  include_directories: private_include,
  dependencies: [faults_support, cc.find_library('m', required: false)],
  build_by_default: false,
)
