foreach name : ['containers', 'gate', 'options', 'placement', 'ring', 'secret_files', 'text', 'wire']
  program = executable('test_' + name, 'test_' + name + '.c', dependencies: [cmocka_dep, internal_dep])
  test('unit-' + name, program, env: tap_env, protocol: 'tap', timeout: 120)
endforeach
