# CMakeLists.txt describes the same build for cmake-js; scripts/apple checks that the two agree.
{
  'targets': [
    {
      'target_name': 'metal_kv',
      'sources': ['src-native/module.cc', '<!@(node scripts/native-sources.js common)'],
      'include_dirs': [
        'src-native',
        'include',
        '<!(node -p "require(\'node-addon-api\').include_dir")',
      ],
      'defines': ['NAPI_VERSION=8', 'NAPI_CPP_EXCEPTIONS'],
      'cflags_cc!': ['-fno-exceptions', '-fno-rtti', '-std=gnu++17'],
      # Without contraction, the two backends quantize to the same codes.
      'cflags_cc': ['-std=c++20', '-ffp-contract=off', '-fvisibility=hidden'],
      'conditions': [
        ['OS=="mac"', {
          'sources': ['<!@(node scripts/native-sources.js metal)'],
          # The shaders are embedded while configuring: gyp's actions break on a path with a space.
          'include_dirs': [
            'shaders',
            '<!(node scripts/embed-shaders.js build/generated/shader-source.h)',
          ],
          'xcode_settings': {
            'CLANG_CXX_LANGUAGE_STANDARD': 'c++20',
            'CLANG_ENABLE_OBJC_ARC': 'YES',
            'GCC_ENABLE_CPP_EXCEPTIONS': 'YES',
            'GCC_ENABLE_CPP_RTTI': 'YES',
            'GCC_SYMBOLS_PRIVATE_EXTERN': 'YES',
            'MACOSX_DEPLOYMENT_TARGET': '13.0',
            'OTHER_CPLUSPLUSFLAGS': ['-ffp-contract=off'],
          },
          'link_settings': {
            'libraries': ['-framework Foundation', '-framework Metal', '-framework CoreGraphics'],
          },
        }, {
          'sources': ['src-native/no-metal.cc'],
        }],
      ],
    },
  ],
}
