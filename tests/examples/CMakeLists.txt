# Installs the project, builds examples/ against that copy as a user would, and runs the programs.
set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
set(programs ${CMAKE_CURRENT_BINARY_DIR}/programs)
set(warnings "-Wall -Wextra -Wpedantic -Wno-missing-field-initializers -Werror")

add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
add_test(NAME build_examples COMMAND ${CMAKE_CTEST_COMMAND}
  --build-and-test ${PROJECT_SOURCE_DIR}/examples ${programs} --build-generator ${CMAKE_GENERATOR} --build-noclean
  --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_C_STANDARD=99 -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
    -DCMAKE_C_COMPILER=${CMAKE_C_COMPILER} "-DCMAKE_C_FLAGS=${CMAKE_CXX_FLAGS} ${warnings}"
    -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS} ${warnings}")
set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(build_examples PROPERTIES FIXTURES_REQUIRED installed FIXTURES_SETUP examples)

set(case ${PROJECT_SOURCE_DIR}/tests/cases/qwen3_moe)
function(moiety_test_example name expected)
  add_test(NAME example_${name} COMMAND ${programs}/${name} ${case}/model 1 ${case}/adapters/fused_r4)
  set_tests_properties(example_${name} PROPERTIES FIXTURES_REQUIRED examples PASS_REGULAR_EXPRESSION "${expected}")
endfunction()

# For the token of the examples, transformers and PEFT give 0.175 and -0.953.
set(first_outputs "^base 0.1[78], adapted -0.9[56]\n$")
moiety_test_example(layer_c "${first_outputs}")
moiety_test_example(layer_cpp "${first_outputs}")
moiety_test_example(hooks "^before the activation 3, output 4.5 50\n$")
moiety_test_example(backend "agrees with the reference")

add_test(NAME installed_command COMMAND ${prefix}/${CMAKE_INSTALL_BINDIR}/moiety inspect ${case}/model)
set_tests_properties(installed_command PROPERTIES FIXTURES_REQUIRED installed)
