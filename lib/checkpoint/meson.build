checkpoint_sources = files(
  'claim.c',
  'commit.c',
  'cursor.c',
  'generation.c',
  'io.c',
  'key.c',
  'lock.c',
  'manifest.c',
  'prune.c',
  'read.c',
  'safetensors.c',
  'write.c',
)
