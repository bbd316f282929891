lib_sources += files(
  'assembly.c',
  'barrier.c',
  'directory.c',
  'identity.c',
  'inspect.c',
  'join.c',
  'listen.c',
  'local.c',
  'member.c',
  'relay.c',
  'rendezvous.c',
  'scheduler.c',
)
