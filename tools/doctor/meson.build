# A library, so that tests can give it machines that they don't have.
doctor_dep = declare_dependency(
  link_with: static_library(
    'kvlane-doctor',
    files('forked.c', 'examine.c', 'report.c', 'settings.c', 'trial.c'),
    files('gather_host.c', 'gather_rdma.c', 'judge_host.c', 'judge_rdma.c'),
    files('agent.c', 'cluster.c', 'contact.c', 'pairs.c', 'way_back.c'),
    dependencies: launcher_dep,
  ),
  dependencies: launcher_dep,
)
