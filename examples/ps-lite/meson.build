# Without a C++ compiler, this example and the tests of include/ps are left out.
with_cpp = add_languages('cpp', required: false, native: false)
if with_cpp
  executable('sum', 'sum.cc', dependencies: kvlane_ps_dep, override_options: 'cpp_std=c++11')
endif
