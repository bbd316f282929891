sum_common_sources = files('convert.c', 'cpu.c', 'initial.c', 'integer_mean.c', 'portable.c', 'sum.c', 'update.c')
sum_neon_sources = files('neon.c')

sum_sources = sum_common_sources
sum_variants = []

if host_machine.cpu_family() == 'aarch64'
  sum_sources += sum_neon_sources
elif host_machine.cpu_family() == 'x86_64'
  # A library each, so that no other file is compiled for instructions that a CPU may lack.
  foreach isa, flags : {'avx2': ['-mavx2', '-mf16c'], 'avx512': ['-mavx512f', '-mavx512bw']}
    sum_variants += static_library(
      'kvlane-sum-' + isa,
      isa + '.c',
      c_args: flags,
      include_directories: private_include,
      gnu_symbol_visibility: 'hidden',
      pic: true,
    )
  endforeach
endif
