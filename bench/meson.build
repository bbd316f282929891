bench_dependencies = [doctor_dep, dependency('dl'), cc.find_library('m')]

subdir('report')

commit_h = vcs_tag(
  command: [find_program('commit'), meson.project_source_root()],
  input: 'commit.h.in',
  output: 'commit.h',
  fallback: '',
)

bench_exe = executable(
  'kvlane-bench',
  files('main.c', 'origin.c', 'stats.c'),
  commit_h,
  files('buffers.c', 'entry.c', 'pattern.c', 'ports.c'),
  files('rates.c', 'resident.c', 'rounds.c', 'team.c'),
  files('transfer.c', 'workload.c'),
  files('collective.c', 'collective_workload.c'),
  files('growth.c', 'growth_workload.c'),
  files('links.c', 'links_pair.c', 'links_print.c'),
  files('objects.c', 'objects_workload.c'),
  files('rows.c', 'rows_workload.c'),
  files('sum.c', 'sum_workload.c'),
  report_sources,
  dependencies: bench_dependencies,
  install: true,
)

subdir('peers')
