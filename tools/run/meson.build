# kvlane-bench starts its job with this too, and the doctor reaches its hosts.
launcher_dep = declare_dependency(
  link_with: static_library(
    'kvlane-launcher',
    files('blame.c', 'culprit.c', 'launch.c', 'phases.c', 'startup.c', 'supervisor.c'),
    files('environment.c', 'hosts.c', 'job.c'),
    files('bootstrap.c', 'packet.c', 'remote.c', 'site.c', 'sync.c'),
    files('input.c', 'relay.c', 'sink.c', 'stream.c'),
    files('agent.c', 'agent_start.c', 'child.c', 'core.c', 'descendants.c', 'orders.c', 'preemption.c'),
    dependencies: support_dep,
  ),
  dependencies: support_dep,
)
