# The core's C++ tests under the sanitizers, for ctest. `make sanitize` builds and runs them.
enable_testing()

# ThreadSanitizer needs its addresses free, which a randomised layout can't promise.
execute_process(COMMAND setarch -R true RESULT_VARIABLE setarch_status OUTPUT_QUIET ERROR_QUIET)
if(setarch_status EQUAL 0)
  set(with_fixed_layout setarch -R)
endif()

function(add_sanitized_core name checks)
  add_library(${name} OBJECT ${core_sources})
  set_up_core(${name})
  target_compile_options(${name} PUBLIC -O1 -g1 -fsanitize=${checks} -fno-sanitize-recover=all)
  target_link_options(${name} PUBLIC -fsanitize=${checks})
endfunction()

function(add_program name source core)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE ${core})
endfunction()

add_sanitized_core(core_thread thread)
add_sanitized_core(core_address address,undefined)

foreach(sanitizer thread address)
  add_program(races_${sanitizer} tests/cpp/races.cpp core_${sanitizer})
  add_test(NAME races_${sanitizer} COMMAND ${with_fixed_layout} $<TARGET_FILE:races_${sanitizer}>)
endforeach()

add_program(model tests/cpp/model/main.cpp core_address)
foreach(case sound endless driver_error driver_shortage host_shortage)
  add_test(NAME model_${case} COMMAND ${with_fixed_layout} $<TARGET_FILE:model> ${case} 4)
endforeach()
