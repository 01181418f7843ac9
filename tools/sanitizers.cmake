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

# The watch, over the stand-in driver. Each line of cases.txt has a case and its settings.
file(GLOB stand_in_sources tests/cpp/stand_in/*.cpp)
file(STRINGS tests/cpp/watch/cases.txt watch_cases)
add_library(stand_in SHARED ${stand_in_sources} core/base/environment.cpp core/base/sizes.cpp
            core/driver/simulated/simulated_card.cpp
            core/driver/simulated/simulated_memory.cpp core/driver/simulated/simulated_streams.cpp)
set_up_core(stand_in)
set_target_properties(stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1 UNITY_BUILD_MODE BATCH UNITY_BUILD_BATCH_SIZE 0
                      CXX_VISIBILITY_PRESET hidden)
target_link_options(stand_in PRIVATE LINKER:-Bsymbolic
                    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/tests/cpp/stand_in/exports.map")
foreach(sanitizer thread address)
  add_program(watch_${sanitizer} tests/cpp/watch/cases.cpp core_${sanitizer})
  target_include_directories(watch_${sanitizer} SYSTEM PRIVATE "${cuda_headers}")
  target_link_libraries(watch_${sanitizer} PRIVATE stand_in)
  foreach(line ${watch_cases})
    string(REPLACE " " ";" settings "${line}")
    list(POP_FRONT settings case)
    list(GET settings -1 setting)
    add_test(NAME ${case}_${sanitizer} COMMAND ${CMAKE_COMMAND} -E env WATCH=${setting} VRAMPOOL_BACKEND=cuda
             VRAMPOOL_SIMULATED_MEMORY=4GiB ${with_fixed_layout} $<TARGET_FILE:watch_${sanitizer}> ${case})
  endforeach()
endforeach()

add_program(model tests/cpp/model/main.cpp core_address)
foreach(case sound endless moves driver_error driver_shortage host_shortage)
  add_test(NAME model_${case} COMMAND ${with_fixed_layout} $<TARGET_FILE:model> ${case} 4)
endforeach()
