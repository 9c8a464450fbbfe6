path: HuggingFaceH4/ultrafeedback_binarized
split: train_prefs
eval_split: test_prefs
