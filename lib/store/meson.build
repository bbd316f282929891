lib_sources += files(
  'planes.c',
  'round.c',
  'sequencer.c',
  'snapshot.c',
  'state.c',
  'table.c',
  'tensor.c',
  'updaters.c',
)
