# Writes this folder's two CSV files from the survival package: Rscript convert.R
visits <- survival::pbcseq
first <- visits[!duplicated(visits$id), ]
write.csv(
  data.frame(
    patient_id = first$id,
    age = round(first$age, 1),
    sex = ifelse(first$sex == "f", "female", "male"),
    treatment = ifelse(first$trt == 1, "D-penicillamine", "placebo"),
    followup_days = first$futime,
    died = as.integer(first$status == 2)
  ),
  "patients.csv", row.names = FALSE, quote = FALSE
)
codes <- list(
  examination = c(ascites = "Ascites", hepato = "Enlarged liver", spiders = "Spider naevi", edema = "Oedema grade",
                  stage = "Histological stage"),
  lab = c(bili = "Bilirubin", chol = "Cholesterol", albumin = "Albumin", alk.phos = "Alkaline phosphatase",
          ast = "AST", platelet = "Platelets", protime = "Prothrombin time")
)
records <- do.call(rbind, lapply(names(codes), function(domain) do.call(rbind, lapply(names(codes[[domain]]),
  function(column) data.frame(patient_id = visits$id, time = visits$day, domain = domain,
                              code = codes[[domain]][[column]], value = visits[[column]])))))
records <- records[!is.na(records$value), ]
write.csv(records[order(records$patient_id, records$time), ], "visits.csv", row.names = FALSE, quote = FALSE)
