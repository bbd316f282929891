checkpoint_sources = files(
  'commit.c',
  'cursor.c',
  'generation.c',
  'io.c',
  'key.c',
  'manifest.c',
  'read.c',
  'safetensors.c',
  'write.c',
)
