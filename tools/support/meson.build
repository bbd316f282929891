# What kvlane and kvlane-bench share, and their way to the library's insides.
support_dep = declare_dependency(
  link_with: static_library(
    'kvlane-support',
    files('base.c', 'command.c', 'json.c', 'settings.c', 'words.c'),
    files('forked.c', 'process.c', 'subprocess.c'),
    files('facts_host.c', 'facts_ip.c', 'facts_json.c', 'facts_rdma.c', 'facts_sysfs.c'),
    files('inspector.c', 'network.c', 'verdict.c'),
    dependencies: internal_dep,
  ),
  include_directories: tools_include,
  dependencies: internal_dep,
)
