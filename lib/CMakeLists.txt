# The layers, lowest first. docs/architecture.md says what each is for.
ftune_layer(support USES kernels LINKS deps::spdlog OpenSSL::Crypto ${CMAKE_DL_LIBS})
target_include_directories(ftune_support PUBLIC .)
target_link_libraries(ftune_support PUBLIC deps::fmt nlohmann_json::nlohmann_json Threads::Threads)

ftune_layer(recipe USES support LINKS deps::yaml)
ftune_layer(hub USES support LINKS CURL::libcurl deps::yaml)
ftune_layer(text USES support LINKS deps::pcre2 deps::utf8proc)
ftune_layer(data USES hub recipe text LINKS ZLIB::ZLIB)
ftune_layer(rewards USES recipe text LINKS deps::pcre2)
ftune_embed(ftune_rewards kRewardWorker ${PROJECT_SOURCE_DIR}/scripts/bridges/reward_worker.py)
ftune_embed(ftune_rewards kMathMatch ${PROJECT_SOURCE_DIR}/scripts/bridges/math_match.py)
ftune_layer(report USES recipe text)
ftune_embed(ftune_report kReportStyle ${CMAKE_CURRENT_SOURCE_DIR}/report/page/style.css)
ftune_embed(ftune_report kReportScript ${CMAKE_CURRENT_SOURCE_DIR}/report/page/script.js)
ftune_embed(ftune_report kWandbBridge ${PROJECT_SOURCE_DIR}/scripts/bridges/wandb_logger.py)
ftune_layer(plan USES support)

ftune_layer(tensor USES data plan)
target_link_libraries(ftune_tensor PUBLIC deps::torch)
target_precompile_headers(ftune_tensor PRIVATE
  <ATen/core/Tensor.h> <ATen/TensorOperators.h> <filesystem> <fmt/format.h> <span>)

ftune_layer(ops TORCH USES tensor)
ftune_layer(weights TORCH USES ops)
ftune_layer(parallel TORCH USES weights LINKS deps::c10d)
ftune_layer(model TORCH USES parallel)
ftune_layer(engine TORCH USES model)
ftune_layer(rollout TORCH USES engine)
ftune_layer(checkpoint TORCH USES parallel)
ftune_layer(stages TORCH USES checkpoint engine hub report rewards rollout)
ftune_embed(ftune_stages kTransformersBridge
            ${PROJECT_SOURCE_DIR}/scripts/bridges/transformers_logits.py)
set_source_files_properties(stages/continuity.cpp PROPERTIES
                            COMPILE_DEFINITIONS FTUNE_VERSION="${PROJECT_VERSION}")
