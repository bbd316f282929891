sum_checks = files(
  'checks.c',
  'encodings.c',
  'examples.c',
  'optimizers.c',
  'reference.c',
  'rows.c',
  'trial.c',
  'updates.c',
)

test_sum = executable('test_sum', 'test_sum.c', sum_checks, dependencies: [cmocka_dep, internal_dep])
test('sum-dispatch', test_sum, env: tap_env, protocol: 'tap')

native_isas = {'x86_64': ['avx2', 'avx512'], 'aarch64': ['neon']}
foreach isa : ['portable'] + native_isas.get(host_machine.cpu_family(), [])
  test('sum-' + isa, test_sum, args: isa, env: tap_env, protocol: 'tap', timeout: 300)
endforeach

# QEMU faults on the elements that a mask leaves out, as AMD's manual allows. No sanitizer runs in it.
if host_machine.cpu_family() == 'x86_64' and get_option('b_sanitize') == 'none'
  # Through env, so that a missing QEMU fails the test by name instead of dropping it.
  test(
    'sum-avx2-emulated',
    find_program('env'),
    args: ['qemu-x86_64', '-cpu', 'max', test_sum, 'avx2', '*unreadable page'],
    env: tap_env,
    protocol: 'tap',
  )
endif

if host_machine.cpu_family() != 'aarch64'
  test(
    'sum-neon-emulated',
    find_program('run-emulated-neon'),
    args: [
      ['-std=c11', '-O2', '-D_GNU_SOURCE', '-ffp-contract=off'],
      ['-Werror', '-Wall', '-Wextra', '-Wformat=2', '-Wno-format-truncation'],
      ['-Wmissing-prototypes', '-Wshadow', '-Wstrict-prototypes', '-Wvla'],
      '-I' + meson.project_source_root() / 'include',
      '-I' + meson.project_source_root() / 'lib',
      files('emulated_neon.c'),
      files('../../lib/base/error.c', '../../lib/base/updater.c', '../../lib/base/text.c'),
      sum_checks,
      sum_common_sources,
      sum_neon_sources,
    ],
    protocol: 'tap',
    suite: 'slow',
    timeout: 600,
  )
endif
