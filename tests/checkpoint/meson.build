checkpoint_support = static_library(
  'checkpoint-support',
  files('model.c', 'scratch.c'),
  dependencies: [cmocka_dep, internal_dep],
)

foreach name : ['round_trip', 'damage', 'generations', 'sharing', 'changes', 'lookup', 'objects', 'export']
  test(
    'checkpoint-' + name,
    executable(
      'test_' + name,
      'test_' + name + '.c',
      c_args: '-DFIXTURES="@0@"'.format(meson.project_source_root() / 'tests/store/fixtures'),
      link_with: checkpoint_support,
      dependencies: [cmocka_dep, internal_dep],
    ),
    args: name == 'export' ? [kvlane_exe] : [],
    env: tap_env,
    protocol: 'tap',
    timeout: 300,
  )
endforeach
