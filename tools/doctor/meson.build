# A library, so that tests can give it machines that they don't have.
doctor_dep = declare_dependency(
  link_with: static_library(
    'kvlane-doctor',
    files('examine.c', 'report.c', 'trial.c'),
    files('judge_card.c', 'judge_host.c', 'judge_ip.c', 'judge_rdma.c', 'judge_roce.c'),
    files('agent.c', 'cluster.c', 'contact.c', 'pairs.c', 'way_back.c'),
    dependencies: launcher_dep,
  ),
  dependencies: launcher_dep,
)
