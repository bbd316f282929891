foreach name : [
  'acceptor', 'budget', 'catalog', 'containers', 'engine', 'huge_pages', 'link_info', 'link_memory', 'options', 'ordering',
  'pairing', 'placement', 'reactor', 'ring', 'secret_files', 'space', 'spin', 'table', 'text', 'wire',
]
  program = executable('test_' + name, 'test_' + name + '.c', dependencies: [cmocka_dep, internal_dep])
  test('unit-' + name, program, env: tap_env, protocol: 'tap', timeout: 120)
endforeach

# It needs a process of its own, which the harness gives.
test_memlock = executable('test_memlock', 'test_memlock.c', dependencies: [internal_dep, harness_dep])
test('unit-memlock', test_memlock, args: 'shm', protocol: 'tap', timeout: 120)
