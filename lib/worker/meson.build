lib_sources += files(
  'buffer.c',
  'checkpoint.c',
  'courier.c',
  'key.c',
  'op.c',
  'piece.c',
  'plan.c',
  'progress.c',
  'queue.c',
  'submit.c',
  'worker.c',
)
